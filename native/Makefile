# Set-up runs this with OUT, NODE_API_HEADERS and NODE_ADDON_API set. The sanitizer run adds SANITIZE, and clears STATIC.
STATIC := -static -s
WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Werror
FUSE_HEADERS := $(patsubst -I%,-isystem %,$(shell pkg-config --cflags fuse3))
# Some distributions have none, and their hosts then lack only volumes.
STATIC_FUSE := $(wildcard $(shell pkg-config --variable=libdir fuse3)/libfuse3.a)
CXXFLAGS := -std=c++20 -O2 $(SANITIZE) -fPIC -fvisibility=hidden -pthread $(WARNINGS) -DNAPI_VERSION=8 -DNAPI_CPP_EXCEPTIONS \
	-isystem "$(NODE_API_HEADERS)" -isystem "$(NODE_ADDON_API)" $(FUSE_HEADERS)
CFLAGS := -std=gnu17 -O2 -D_GNU_SOURCE $(WARNINGS)

OBJECTS := $(patsubst addon/%.cc,$(OUT)/%.o,$(wildcard addon/*.cc))

.DELETE_ON_ERROR:
all: $(OUT)/coppice.node $(OUT)/agent $(OUT)/jail $(OUT)/read_only_memory.so $(OUT)/keeper $(OUT)/hook.so $(OUT)/relay \
	$(OUT)/census $(if $(STATIC_FUSE),$(OUT)/volume)

$(OUT)/%.o: addon/%.cc $(wildcard addon/*.h) Makefile
	$(CXX) $(CXXFLAGS) -c $< -o $@.partial && mv $@.partial $@

$(OUT)/coppice.node: $(OBJECTS)
	$(CXX) $(SANITIZE) -shared -pthread $^ $(shell pkg-config --libs fuse3 libzstd) -o $@.partial && mv $@.partial $@

$(OUT)/agent: $(wildcard agent/*.c agent/*.h) Makefile
	$(CC) $(CFLAGS) $(SANITIZE) $(STATIC) $(filter %.c,$^) -o $@.partial && mv $@.partial $@

$(OUT)/jail: jail/jail.c jail/tap.c jail/witness.c jail/jail.h Makefile
	$(CC) $(CFLAGS) $(SANITIZE) $(STATIC) $(filter %.c,$^) -o $@.partial && mv $@.partial $@

$(OUT)/read_only_memory.so: jail/read_only_memory.c Makefile
	$(CC) $(CFLAGS) -fPIC -shared $< -o $@.partial && chmod 755 $@.partial && mv $@.partial $@

$(OUT)/keeper: $(wildcard keeper/*.c keeper/*.h) hook/mailbox.h Makefile
	$(CC) $(CFLAGS) $(SANITIZE) $(STATIC) $(filter %.c,$^) -o $@.partial && mv $@.partial $@

$(OUT)/relay: relay/relay.c Makefile
	$(CC) $(CFLAGS) $(SANITIZE) $(STATIC) $< -o $@.partial && mv $@.partial $@

$(OUT)/census: census/census.c volume/name.h Makefile
	$(CC) $(CFLAGS) $(SANITIZE) $(STATIC) $< -o $@.partial && mv $@.partial $@

# libfuse can load modules, of which the linker warns. None is asked for, and the wrapper takes the place of that call.
$(OUT)/volume: $(wildcard volume/*.c volume/*.h) Makefile
	$(CC) $(CFLAGS) $(SANITIZE) $(STATIC) $(FUSE_HEADERS) $(filter %.c,$^) -Wl,--wrap=dlopen \
		$(shell pkg-config --static --libs fuse3) -o $@.partial && mv $@.partial $@

# It gets every symbol from the bash that loads it, whichever C library that has.
$(OUT)/hook.so: hook/hook.c hook/mailbox.h Makefile
	$(CC) $(CFLAGS) -U_FORTIFY_SOURCE -fno-stack-protector -fPIC -shared -nostdlib -s -Wl,-z,now,-z,nodelete $< -o $@.partial && mv $@.partial $@
