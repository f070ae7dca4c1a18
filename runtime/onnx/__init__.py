"""ONNX models, on ONNX Runtime. `packcall.runtime.load` loads one."""
