"""Every option, declared once; flags and YAML keys are derived from the declarations."""
