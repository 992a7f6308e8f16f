# A plugin needs rillet's headers, and links nothing of it.
RILLET_FLAGS ?= $(shell pkg-config --cflags rillet)

waves.so: waves.c
	$(CC) -std=c99 -O2 -pedantic -Wall -Wextra $(CFLAGS) -shared -fPIC $(RILLET_FLAGS) waves.c -lm -o $@
