/* Asks the driver about the GPUs, and waits for them. It never makes a context. */
#ifndef TP_CUDA_DEVICES_H
#define TP_CUDA_DEVICES_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char name[256];
    int64_t total_bytes;
    int major, minor, multiprocessors, memory_clock_khz, bus_width_bits;
} tp_device_facts;

/* 0 until the driver is loaded. */
int tp_device_count(void);
bool tp_device_in_use(int ordinal);
bool tp_describe_device(int ordinal, tp_device_facts *facts);

/* Waits for all the work on the devices that the program uses. Not during a graph capture.
 * False if any may still be running. */
bool tp_synchronize_devices(void);

/* Whether this thread is in that wait, which is not the program's. */
bool tp_is_synchronizing(void);

#endif
