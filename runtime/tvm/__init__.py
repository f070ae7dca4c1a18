"""Relax models that TVM compiled, on TVM's own runtime. `packcall.runtime.load` loads one."""
