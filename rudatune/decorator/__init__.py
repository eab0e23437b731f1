"""`tuned`: a function with candidates, as a thin layer over a `TunableSet` and a `LocalTuner`.

    @rudatune.tuned
    def total(x, axis=0): ...       # the reference

    @total.candidate
    def by_product(x, axis=0): ...

A call's arguments become the set's inputs, one per parameter (`parameters`). They give the key
(`default_key`) and the device (`first_device`), and `hit_path` hands all three to the
tuner. `dynamo` takes its place while `torch.compile` traces a call.
"""

from rudatune.decorator.tuned import Tuned, tuned

__all__ = ["Tuned", "tuned"]
