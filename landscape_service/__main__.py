from landscape_service.cli.main import main

main(prog_name="landscape")
