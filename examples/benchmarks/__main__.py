from examples.benchmarks.headline import main

main()
