"""What happens when: schedules, streams, the event simulation, and its result."""
