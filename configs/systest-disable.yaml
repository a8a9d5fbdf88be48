# What `systest` excludes when it searches a directory. A file that -t names always runs.

# Naming a group with -g includes it again.
exclude_groups:
  - large

# File names, or the ends of paths.
disabled_test_files: []
