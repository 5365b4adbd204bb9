"""What run_benchmark.py and compare_cpu.py are made of."""
