"""The engines that compare_cpu.py times, and their copies of a model."""
