from rlmega.cli.main import main

main()
