"""The matrix product and attention as CPU kernels. Plain JAX is their reference."""
