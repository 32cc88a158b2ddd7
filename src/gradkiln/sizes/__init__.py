"""Run-time sizes: integers that a program is compiled without, and the guards on what Python learns of them."""
