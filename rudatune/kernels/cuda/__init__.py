"""The CUDA kernels, and the host code that plans and launches them.

A planner (`plan_conv`, `plan_matmul`, …) turns a task into a `LaunchPlan`, with no driver. A
`Launcher` compiles the plan's kernel variants and enqueues them. Terms used throughout:

- chunk: 16 aligned bytes, the widest load or store of a thread;
- line: the elements along a view's last axis;
- tap: one position of a convolution's filter;
- step: one iteration of a main loop (CUTLASS's k-tile);
- split: one of the ranges that split-K cuts a sum into.
"""
