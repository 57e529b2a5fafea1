from collective.cli import main

main()
