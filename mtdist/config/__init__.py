"""This package declares every option once, and derives flags and YAML keys from the declarations.

Read `options.py` first. Each part imports only those that come before it here:

    options.py, value_types.py   how an option is declared, and the types that options share
    sections/                    the groups of options
    presets.py                   the model sizes that `--arch` names
    choices/                     what a run from text does about the options that are left out
    commands/                    one config for each command, which combines sections
    fairseq/                     what becomes of the fairseq flags that are not options of mtdist
    parsing/                     how a command line and YAML files become a config
"""
