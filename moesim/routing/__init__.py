"""Where tokens go: traces, policies, expert placements, and the traffic that they make."""
