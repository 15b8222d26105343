from rlmega.commands.main import main

main()
