"""The distributions of a task's inputs."""
