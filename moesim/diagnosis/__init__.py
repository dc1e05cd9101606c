"""Why a real job is slower than predicted, from its log, its profile or its step time."""
