"""Where MLX's own `mlx.launch` script looks for its code."""
