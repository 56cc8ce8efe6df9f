"""What can be learnt about a program: its ranges, margins, errors and dependences."""
