from rowlane._cli import main

main()
