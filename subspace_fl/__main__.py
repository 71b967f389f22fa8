from subspace_fl.cli import main

main()
