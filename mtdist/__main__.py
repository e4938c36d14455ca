from mtdist.cli.main import main

main()
