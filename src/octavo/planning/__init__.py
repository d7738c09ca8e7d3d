"""Options, a model's config and a device give a `Plan`. Needs no weights and no framework."""
