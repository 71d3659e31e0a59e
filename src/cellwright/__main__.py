from cellwright.cli import main

main()
