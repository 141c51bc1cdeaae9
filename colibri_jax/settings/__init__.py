"""Every setting, how it is parsed, and where its value comes from.

A setting is declared once, in `schema.py`, with its default, parser and help. Its flag, keyword, environment variable
and config key all come from that declaration. Flags and keywords override the environment, which overrides the config
file. Parsed settings are frozen, and a bad value raises a `SettingsError` that names the setting.
"""
