from bitlane.cli import main

main()
