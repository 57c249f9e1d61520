from fedsweep.cli import main

main()
