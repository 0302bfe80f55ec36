"""FX graphs of ATen ops, as Inductor has them after AOTAutograd."""
