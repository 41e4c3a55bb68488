"""rowlane's benchmarks, and the gate that holds a run against earlier ones."""
