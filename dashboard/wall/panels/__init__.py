"""What each panel shows, as plain values. No model reaches a template, so a hidden name cannot slip into one."""

MOST_ROWS = 24  # more than any screen has room for; the browser counts those that do not fit
