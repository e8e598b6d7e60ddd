from attnrewrite.cli.app import main

main()
