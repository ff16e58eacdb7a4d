"""`core new-plugin`. A package is `templates/common` and then its kind's folder, filled in."""
