"""Follows a shell script to the commands that it would run, and runs none of them.

tree-sitter parses it. Variables, arrays, arithmetic, loops, conditions and functions are then
worked out as far as the text alone allows, and the rest stays unknown by name.
"""
