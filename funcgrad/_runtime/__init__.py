"""What a call runs on: devices, memory, random state, ranks, progress and display."""
