from pdsim.cli.main import main

main()
