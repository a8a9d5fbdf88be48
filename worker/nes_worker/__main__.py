from nes_worker.cli import main

main()
