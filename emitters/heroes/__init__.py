"""The emitters. Each looks at a fusion and gives a schedule, or a refusal."""
