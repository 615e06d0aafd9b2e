from paramhub._cli import main

main()
