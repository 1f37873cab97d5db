from clickodds_cli.main import main

if __name__ == "__main__":  # Spawned worker processes import this module too.
    main()
