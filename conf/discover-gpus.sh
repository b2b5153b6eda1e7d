#!/bin/sh
# Spark's GPU discovery script. It lists the GPUs inside this process's CUDA_VISIBLE_DEVICES.
exec spark-gpu-bind discover
