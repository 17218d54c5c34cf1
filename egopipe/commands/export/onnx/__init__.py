"""`export --format onnx`: one graph from what a robot sends to the actions that it plays."""

ONNX_FORMAT = "onnx"
