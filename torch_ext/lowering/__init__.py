"""From ATen nodes to functions of indices. One file for each family of operators."""
