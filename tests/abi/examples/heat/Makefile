# A plugin needs rillet's headers, and links nothing of it.
RILLET_FLAGS ?= $(shell pkg-config --cflags rillet)

heat.so: heat.c spread.inc
	$(CC) -std=c99 -O2 -pedantic -Wall -Wextra $(CFLAGS) -shared -fPIC $(RILLET_FLAGS) heat.c -o $@

spread.inc: spread.cu
	sed 's/[\\"]/\\&/g; s/.*/"&\\n"/' $< > $@
