import jax

# The answers come from NumPy, and a GPU's or TPU's products are coarser unless told otherwise.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
