"""`freeze`: Dynamo captures a model's graphs, and a pass fuses their convolutions."""
