"""Many jobs for one question: studies, and searches on Ray."""
