"""Triton kernels for float32, bfloat16 and float16 maps. Statistics are always float32."""
