from gemmtune_server.cli import main

main()
