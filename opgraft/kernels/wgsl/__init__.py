"""WGSL shaders for Vulkan and WebGPU. They need no optional feature, not even `f16`.

Sizes are constants of a shader. A thread works on quads: four neighbouring channels, as fp32.
"""
