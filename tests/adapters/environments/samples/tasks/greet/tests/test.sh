#!/bin/sh
case "$(cat /app/greeting.txt)" in
    hello) echo 1 > /logs/verifier/reward.txt ;;
    crash) exit 1 ;; # stands for a verifier that breaks before it has a result
    *) echo 0 > /logs/verifier/reward.txt ;;
esac
