from rewardserve.serve.cli import main

raise SystemExit(main())
